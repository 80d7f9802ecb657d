"""The Jinja environment that chat templates are written for."""

import functools
import json
from collections.abc import Mapping
from types import BuiltinMethodType, GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import make_attrgetter, sync_do_join
from jinja2.nodes import EvalContext, Node
from jinja2.parser import Parser
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from lockstep.base.errors import ModelError, one_line
from lockstep.text.prompts.sandbox import costs
from lockstep.text.prompts.sandbox.budget import Budget, current
from lockstep.text.prompts.sandbox.charging import CHARGES, add_charges

MAX_TEMPLATE_CHARACTERS = 1 << 18

_CALL_STEPS = 8
_DICT_ATTRIBUTES = frozenset(dir(dict))
_JINJAS_OWN_OPTIONS = ("_loop_vars", "_block_vars")


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise ModelError(
                f"the chat template has {len(source)} characters, "
                f"and the limit is {MAX_TEMPLATE_CHARACTERS}"
            )
        environment = _Environment()
        try:
            add_charges(tree := environment.parse(source))
            tree.set_environment(environment)
            self._compiled = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            cause = one_line(error)
            raise ModelError(f"line {error.lineno} of the chat template: {cause}") from None
        except (RecursionError, MemoryError):  # Python's parser gives the second
            raise ModelError("the chat template is nested too deeply") from None
        except Exception as error:  # Jinja leaves some faults for Python's compiler to find
            cause = error.msg if isinstance(error, SyntaxError) else one_line(error)
            raise ModelError(f"the chat template cannot be compiled: {cause}") from None

    def render(self, values: Mapping[str, object], **more: object) -> str:
        """Raises OverrunError, or whatever the template does."""
        values = {**values, **more}
        token = current.set(Budget(values))
        try:
            return self._compiled.render(values)
        finally:
            current.reset(token)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "-", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
            optimized=False,
        )
        self.filters.update(join=_join, tojson=_to_json)
        self.globals["raise_exception"] = raise_exception
        del self.filters["random"], self.globals["lipsum"]  # a prompt must repeat
        self.filters = {name: _charged(name, each) for name, each in self.filters.items()} | CHARGES
        self.tests = {
            name: each if name in ("string", "float") else _charged(name, each)
            for name, each in self.tests.items()
        }

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = current.get()
        if operator == "+" and type(left) is type(right) is str:  # most of them
            budget.make(len(left) + len(right))
            return left + right
        if operator == "%" and type(left) is type(right) is int:  # to tell whose turn it is
            return left % right
        costs.charge_operator(budget, operator, left, right)
        return costs.charge_result(budget, self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        is_native = type(function) is BuiltinMethodType
        if is_native and function.__qualname__ == "dict.get" and type(arguments[0]) is str:
            return function(*arguments)  # the commonest call, and as cheap as a look-up
        budget = current.get()
        budget.step(_CALL_STEPS + len(arguments) + len(options))
        if isinstance(function, Macro | LoopContext | BlockReference):  # their bodies pay
            budget.enter_call()
            result = super().call(context, function, *arguments, **options)
            budget.leave_call()
            budget.scan(len(result))
            return result
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        name = costs.method_name(getattr(method, "__name__", "").lower().removeprefix("safe_"))
        if name in costs.FREE or name == "items":
            return super().call(context, function, *arguments, **options)
        if costs.runs_through(name):
            arguments = tuple(map(_unrolled, arguments))
        given = {key: value for key, value in options.items() if key not in _JINJAS_OWN_OPTIONS}
        owner = [method.__self__] if hasattr(method, "__self__") else []
        costs.charge_call(budget, name, [*owner, *arguments], given)
        if is_native and type(function.__self__) is str:  # it needs no context
            return costs.charge_result(budget, function(*arguments, **given))
        return costs.charge_result(budget, super().call(context, function, *arguments, **options))

    def getitem(self, obj: Any, argument: Any) -> Any:
        budget = current.get()
        # A filter may look up any number of keys.
        size = len(argument) if type(argument) is str else budget.measure(argument, may_print=False)
        budget.step(1 + size // 64)
        if type(obj) is dict and type(argument) is str and argument in obj:
            return obj[argument]
        return super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja gets to `message.role` by way of an exception. This wins back what charges cost."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's answer for the commonest types, without its dozen tests of their class."""
        if type(obj) in (str, LoopContext, Namespace):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _charged(name: str, function: Any) -> Any:
    if name in costs.FREE or name == "count":  # the filter is length's other name
        return function
    start = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes those its context first

    @functools.wraps(function)
    def charged(*arguments: Any, **options: Any) -> Any:
        budget = current.get()
        budget.step(_CALL_STEPS)
        if costs.runs_through(name):
            arguments = tuple(map(_unrolled, arguments))
        costs.charge_call(budget, name, arguments[start:], options)
        return costs.charge_result(budget, function(*arguments, **options))

    return charged


def _unrolled(value: object) -> object:
    """So that it can be measured."""
    return list(value) if isinstance(value, GeneratorType) else value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@jinja2.pass_eval_context
def _join(context: EvalContext, value: Any, d: str = "", attribute: str | int | None = None) -> str:
    """Jinja's own would print each attribute unmeasured."""
    if attribute is not None:
        value = list(map(make_attrgetter(context.environment, attribute), value))
        current.get().measure(value)
    return sync_do_join(context, value, d)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    *,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
