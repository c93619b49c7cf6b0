import pytest

from tellwhy.errors import UsageError
from tellwhy.text.json_text import dumps, plain


@pytest.mark.parametrize(
    ("value", "compact", "spaced"),
    [
        ({"b": 1, "a": (None, True)}, '{"b":1,"a":[null,true]}', '{"b": 1, "a": [null, true]}'),
        ([1e22, 1e-7, -0.0], "[1e+22,1e-07,-0.0]", "[1e+22, 1e-07, -0.0]"),
        ([float("nan"), float("-inf")], '["NaN","-Infinity"]', '["NaN", "-Infinity"]'),
        ({1: "退款\n\ud800"}, '{"1":"退款\\n\\ud800"}', '{"1": "退款\\n\\ud800"}'),
    ],
)
def test_the_text_that_versions_and_ids_hash_is_fixed(value, compact, spaced):
    assert (dumps(value), dumps(value, spaced=True)) == (compact, spaced)


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)

    with pytest.raises(UsageError, match="plain JSON"):
        plain(loop, "input")
