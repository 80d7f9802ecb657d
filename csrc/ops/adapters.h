// LoRA adapters: a row that has one gets `(x @ A) @ B` added to a product's sums, before the bias.
//
// Rows are grouped by adapter, as they are by expert, so each adapter is read once in a step. The
// work rides on the product's own tasks. Each sum is one chain, so no other row has a say.
#pragma once

#include <map>
#include <vector>

#include "ops/matrix.h"

namespace lockstep {

// What one adapter adds to one product, whose columns may come from several modules.
struct LowRank {
  // A panel has 16 of A's columns: the first half of their padded depth, and then the second.
  Matrix a;
  // One panel, with `depth` steps for each of the product's panels.
  Matrix b;
  int depth;
  // For each half of those: the column of `x @ A` that its steps start at.
  std::vector<int> first_inputs;

  int width() const { return a.num_panels() * kLanes; }
  bool suits(const Matrix& matrix) const;
};

using Adapter = std::map<int, LowRank>;  // by the product's number

// Holds the adapters, and the rows that they have in the product under way.
class Adapters {
 public:
  explicit Adapters(const Kernels& kernels) : kernels_(kernels) {}

  // Numbers start at 1, since a row with 0 has no adapter.
  void add(int number, Adapter adapter);
  void remove(int number) { adapters_.erase(number); }
  bool has(int number) const { return adapters_.contains(number); }

  // Takes each row's adapter. Returns whether any of them changes this product.
  bool group_rows(int product, std::span<const int32_t> numbers);
  // These tasks compute `x @ A`.
  int num_tasks() const { return static_cast<int>(tasks_.size()); }
  void reduce(int task, const Rows& input) const;
  void fetch(int panel) const;
  // `sums` is a panel's, for those rows.
  void add_to(float* sums, int panel, int first_row, int end_row) const;

 private:
  struct Group {
    const LowRank* low_rank;
    int begin, end;  // in `rows_`
  };
  struct Task {
    Group rows;
    int panel;
  };

  const Kernels& kernels_;
  std::map<int, Adapter> adapters_;
  std::vector<int32_t> present_;  // the numbers that some row has
  std::vector<int> rows_;         // group by group, ascending
  std::vector<Group> groups_;
  std::vector<Task> tasks_;
  Rows reduced_{kLanes};  // `x @ A`, in the order of `rows_`
};

}  // namespace lockstep
