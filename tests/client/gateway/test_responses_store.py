"""The limits of the store behind `previous_response_id`."""

import time

from hypothesis import given
from hypothesis import strategies as st

from stoker.gateway.responses.store import ResponseStore, StoredResponse


def response(name, owner="ada", previous=None, size=10_000):
    return StoredResponse(str(name), owner, bytes(size), b"[]", [], previous)


def test_a_busy_key_evicts_only_its_own_oldest_responses():
    store = ResponseStore(max_bytes=4 * response(0).size)
    store.add(response("quiet", "bob"))
    for number in range(10):
        store.add(response(number))
    assert store.find("bob", "quiet")
    assert [number for number in range(10) if store.find("ada", str(number))] == [7, 8, 9]


def test_a_response_expires(monkeypatch):
    store, now = ResponseStore(max_seconds=60), time.time()
    store.add(old := response("old"))
    monkeypatch.setattr(time, "time", lambda: now + 61)
    assert store.find("ada", "old") is None
    store.add(response("new"))
    assert old.references == 0


@given(st.lists(st.tuples(st.sampled_from(["ada", "bob"]), st.integers(0, 9), st.booleans())))
def test_the_limit_counts_each_turn_that_a_response_can_still_reach(actions):
    store, made = ResponseStore(max_bytes=50_000), []
    for owner, choice, deletes in actions:
        own = [each for each in made if each.owner == owner]
        earlier = own[-choice] if 0 < choice <= len(own) else None
        if deletes and earlier and store.find(owner, earlier.id):
            store.delete(earlier)
        else:  # The earlier response may have gone while this one was being generated.
            made.append(response(len(made), owner, earlier))
            store.add(made[-1])
        found = [each for each in made if store.find(each.owner, each.id)]
        reachable = {turn for each in found for turn in each.chain()}
        assert sum(each.size for each in reachable) <= 50_000
        assert reachable == {each for each in made if each.references}
