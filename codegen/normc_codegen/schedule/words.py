"""Words for the values that their user left without a name."""

from collections.abc import Mapping

from normc_codegen.schedule.values import (
    PRODUCTS,
    QUOTIENTS,
    Center,
    Count,
    Indicator,
    Literal,
    Load,
    Moments,
    Statistic,
    Total,
    Value,
    applies,
    factors_summed,
    is_sum,
    number_of,
    op_name,
)
from normc_ir import ops
from normc_ir.ops.composites import correct

_ADJECTIVES = {"add": "shifted", "subtract": "shifted", "where": "masked", "ldexp": "rescaled"}
_ADJECTIVES |= {"maximum": "clipped", "minimum": "clipped", "round": "rounded", "power": "raised"}
_DEPTH = 6  # of operands that may lend a value their name


def _is_centered(value: Value) -> bool:
    if isinstance(value, Center | Moments) or applies(value, correct):
        return True
    is_less_a_statistic = applies(value, ops.subtract) and value.inputs[1].axes != value.axes
    return is_less_a_statistic and not isinstance(value.inputs[1], Literal | Total)


def _subject(value: Value) -> Value:
    """The operand that it is mostly made of."""
    return max(value.inputs, key=lambda x: (not x.is_bool, len(x.axes), number_of(x) is None))


def noun(value: Value, names: Mapping[Value, str], depth: int = _DEPTH) -> str:
    """A word for it within a longer name."""
    if value in names:
        return names[value]
    match value:
        case Load():
            return value.view.storage.name
        case Statistic() | Count():
            return "size" if isinstance(value, Count) else op_name(value)
    if not (value.inputs and depth):
        return "value"
    if isinstance(value, Total):
        return words_for(value, names, depth - 1)[0]
    if applies(value, ops.sqrt):
        return words_for(value, names, depth - 1)[0]
    if _is_centered(value) or applies(value, ops.exp):
        return "centered" if _is_centered(value) else "exp"
    return noun(_subject(value), names, depth - 1)


def words_for(value: Value, names: Mapping[Value, str], depth: int = _DEPTH) -> list[str]:
    """Names that say what it is, the best first."""
    if not value.inputs or isinstance(value, Statistic):
        return [noun(value, names)]
    own = [names[value]] if value in names else []
    nouns = [noun(x, names, depth) for x in value.inputs]
    subject, first = nouns[value.inputs.index(_subject(value))], value.inputs[0]
    if isinstance(value, Total) and is_sum(value) and (factors := factors_summed(value))[1:]:
        a, b = (noun(x, names, depth) for x in factors)
        if factors[1].axes != factors[0].axes and not set(value.over) & set(factors[1].axes):
            return [*own, f"scaled_{a}_sum"]
        if not isinstance(factors[0], Total):
            return [*own, f"{a}_squares" if factors[0] is factors[1] else f"{a}_dot_{b}"]
    if is_sum(value):
        is_count = isinstance(first, Indicator)
        is_again = subject.endswith(("_sum", "_squares")) or "_dot_" in subject
        return [*own, f"{subject}_{'count' if is_count else 'total' if is_again else 'sum'}"]
    if isinstance(value, Total):
        return [*own, f"{subject}_{value.merge.name}"]
    if value.is_bool:
        return [*own, "mask", f"{subject}_mask", f"{subject}_test", f"{subject}_{op_name(value)}"]
    if _is_centered(value):
        return [*own, "centered", f"centered_{subject}"]
    if applies(value, ops.sqrt):
        return [*own, "deviation" if subject == "variance" else "norm", f"root_of_{subject}"]
    if applies(value, ops.add) and any(0 < (number_of(x) or 0) < 0.01 for x in value.inputs):
        return [*own, f"{'mean_square' if subject.endswith('_squares') else subject}_plus_eps"]
    if applies(value, ops.divide) and is_sum(first) and not value.inputs[1].axes:
        return [*own, "mean", f"{noun(first.inputs[0], names, depth)}_mean"]
    if applies(value, ops.divide) and number_of(first) == 1:
        return [*own, f"inverse_{subject}"]
    if applies(value, *PRODUCTS, *QUOTIENTS, ops.negative) or isinstance(value, Indicator):
        return [*own, f"scaled_{subject}", f"rescaled_{subject}", "_by_".join(nouns)]
    adjective = _ADJECTIVES.get(op_name(value), op_name(value))
    return [*own, *(f"{word}_{subject}" for word in (adjective, "adjusted", "final"))]


def words_for_role(value: Value, user: Value, names: Mapping[Value, str]) -> list[str]:
    """Names for a small value by what it does to a larger one."""
    other = next((x for x in user.inputs if x.axes == user.axes != value.axes), None)
    is_factor, is_term = applies(user, *PRODUCTS), applies(user, ops.add)
    if other is None or value.is_bool or isinstance(value, Total) or not (is_factor or is_term):
        return []
    role = "scale" if is_factor else "shift"
    return [role, f"{noun(other, names)}_{role}"]
