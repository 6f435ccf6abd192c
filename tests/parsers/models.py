"""Documents drawn from the types that read them, so that a new field needs no new test."""

import msgspec.inspect as kinds
from hypothesis import strategies as st

from tests.parsers import strategies

LONG = "9" * 5000  # Python refuses to read so long a number.
words = st.one_of(
    strategies.texts,
    st.sampled_from(["", "a", "b", "-1", "²", "٣", "nan", "inf", "\0", LONG, "a" * 70]),
)
numbers = st.integers(-2, 4) | st.sampled_from([2500, 2501, 2**31 - 1, -(2**31), 2**63 - 1])
anything = st.recursive(
    st.none() | st.booleans() | numbers | st.floats(allow_nan=False, allow_infinity=False) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)


def documents(model, *known, **by_field):
    """Each has the model's shape, and any content. `known` are words that its reader looks for."""
    texts = st.sampled_from(known) | words if known else words

    def of(kind):
        match kind:
            case kinds.StructType():
                required, optional = {}, {}
                for each in kind.fields:
                    is_given = each.name in by_field
                    drawn = by_field[each.name] if is_given else of(each.type)
                    (required if each.required or is_given else optional)[each.encode_name] = drawn
                return st.fixed_dictionaries(required, optional=optional)
            case kinds.NamedTupleType():
                return st.tuples(*(of(each.type) for each in kind.fields)).map(list)
            case kinds.UnionType():
                return st.one_of(*map(of, kind.types))
            case kinds.DictType():
                return st.dictionaries(texts, of(kind.value_type), max_size=3)
            case kinds.CollectionType():
                return st.lists(of(kind.item_type), max_size=3)
            case kinds.LiteralType():
                return st.sampled_from(kind.values)
            case kinds.EnumType():
                return st.sampled_from([each.value for each in kind.cls])
        return {
            kinds.StrType: texts,
            kinds.IntType: numbers,
            kinds.FloatType: st.floats(allow_nan=False, allow_infinity=False) | numbers,
            kinds.BoolType: st.booleans(),
            kinds.NoneType: st.none(),
        }.get(type(kind), texts | anything)

    drawn = of(kinds.type_info(model))
    return st.composite(lambda draw: draw(drawn))()  # Or its whole structure would be its name.
