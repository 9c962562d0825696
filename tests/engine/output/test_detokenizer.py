from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from stoker_engine.output.detokenizer import IncrementalDetokenizer

texts = st.text("abé😀", max_size=30)


def split_at(data, points):
    edges = sorted({0, len(data), *(point % (len(data) + 1) for point in points)})
    return [data[start:end] for start, end in pairwise(edges)]


@given(st.binary(max_size=40), st.lists(st.integers(0)))
def test_decoding_does_not_depend_on_how_the_bytes_are_split(data, points):
    detokenizer = IncrementalDetokenizer([])
    text = "".join(map(detokenizer.feed, split_at(data, points))) + detokenizer.feed(b"", last=True)
    assert text == data.decode(errors="replace")


@given(texts, st.lists(st.text("abé😀", min_size=1, max_size=4)), st.lists(st.integers(0)))
def test_the_text_ends_before_the_first_stop_string(text, stops, points):
    detokenizer, shown, fed = IncrementalDetokenizer(stops), "", b""
    for piece in split_at(text.encode(), points):
        fed += piece
        shown += detokenizer.feed(piece)
        if detokenizer.matched_stop:
            break
    shown += detokenizer.release()
    seen = fed.decode(errors="ignore")
    assert shown == seen[: min((seen.find(s) for s in stops if s in seen), default=len(seen))]
    if any(stop in text for stop in stops):
        assert detokenizer.matched_stop in stops
        assert text.startswith(shown + detokenizer.matched_stop)
    else:
        assert detokenizer.matched_stop is None


def test_only_a_prefix_of_a_stop_string_is_held_back():
    detokenizer = IncrementalDetokenizer(["END"])
    assert [detokenizer.feed(each) for each in (b"aE", b"N", b"EN", b"x")] == ["a", "", "EN", "ENx"]
