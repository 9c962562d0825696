from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from stoker_engine.output.detokenizer import IncrementalDetokenizer

alphabet = st.text("abé😀", max_size=30)


def cut(data, points):
    edges = sorted({0, len(data), *(point % (len(data) + 1) for point in points)})
    return [data[start:end] for start, end in pairwise(edges)]


@given(st.binary(max_size=40), st.lists(st.integers(0)))
def test_any_split_of_any_bytes_decodes_as_the_whole_does(data, points):
    stream = IncrementalDetokenizer([])
    text = "".join(map(stream.feed, cut(data, points))) + stream.feed(b"", last=True)
    assert text == data.decode(errors="replace")


@given(alphabet, st.lists(st.text("abé😀", min_size=1, max_size=4)), st.lists(st.integers(0)))
def test_the_text_ends_before_a_stop_string_or_is_whole(text, stops, points):
    stream, shown, fed = IncrementalDetokenizer(stops), "", b""
    for piece in cut(text.encode(), points):
        fed += piece
        shown += stream.feed(piece)
        if stream.stopped:
            break
    shown += stream.release()
    seen = fed.decode(errors="ignore")
    assert shown == seen[: min((seen.find(s) for s in stops if s in seen), default=len(seen))]
    assert stream.stopped == any(stop in text for stop in stops)


def test_only_what_could_become_a_stop_string_is_held():
    stream = IncrementalDetokenizer(["END"])
    assert [stream.feed(each) for each in (b"aE", b"N", b"EN", b"x")] == ["a", "", "EN", "ENx"]
