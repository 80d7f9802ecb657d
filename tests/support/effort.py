"""Sweeps try a seeded share of their cases, which differs by model. `--thorough` tries all."""

is_thorough = False  # set before any test is collected


def count(usual, thorough):
    return thorough if is_thorough else usual


def crossed(cases, options, period):
    """Pairs each case with every `period`-th option, starting one further for each case."""
    return [
        (*case, option)
        for i, case in enumerate(cases)
        for j, option in enumerate(options)
        if is_thorough or (i + j) % min(period, len(options)) == 0
    ]
