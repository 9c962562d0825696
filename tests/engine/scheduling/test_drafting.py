"""Proposing draft tokens, and choosing how many to verify, on simulated devices."""

import random

import pytest

from stoker_engine.scheduling.drafting import DraftCostModel, Verification, suffix_draft
from stoker_engine.scheduling.prefix_cache import Slot
from stoker_engine.scheduling.proposer import OutputHistory, PredictedText, SuffixProposer
from stoker_engine.scheduling.sequence import Sequence, Slice

PASSAGE = list(range(1000, 1600))


def speedup(answers, prompt, token_cost):
    """Generate known answers, where a step costs 1 and `token_cost` for each token past one."""
    costs, seconds, noise = DraftCostModel(), 0.0, random.Random(0)
    goals = {
        Sequence([*prompt], "a", proposer=SuffixProposer(len(prompt))): prompt + answer
        for answer in answers
    }
    while running := [each for each, goal in goals.items() if len(each.tokens) < len(goal)]:
        plain = [Slice(s, Slot(0, ""), s.tokens[-1:], len(s.tokens), True) for s in running]
        slices = Verification(plain, costs, 96).with_drafts([*map(suffix_draft, running)])
        drafted = sum(len(each.draft) for each in slices)
        seconds += (step := 1 + token_cost * (len(slices) + drafted - 1))
        costs.record(len(slices), drafted, step * noise.uniform(0.9, 1.1))
        for part in slices:
            tokens = part.sequence.tokens
            for drafted_token, token in zip(
                [*part.draft, None], goals[part.sequence][len(tokens) :], strict=False
            ):
                tokens.append(token)
                if token != drafted_token:
                    break
    return len(answers[0]) * (1 + token_cost * (len(answers) - 1)) / seconds


def with_edits(tokens, every):
    return [5000 + i if i % every == 0 else token for i, token in enumerate(tokens)]


@pytest.mark.parametrize(
    ("streams", "token_cost", "at_least"),
    [(1, 0.02, 4.5), (1, 0.25, 2), (8, 0.02, 2.5), (1, 1, 0.95)],
)
def test_an_edited_copy_is_as_much_faster_as_the_device_allows(streams, token_cost, at_least):
    assert speedup([with_edits(PASSAGE, 60)] * streams, PASSAGE, token_cost) > at_least


@pytest.mark.parametrize("token_cost", [0.02, 0.25, 1])
def test_matches_that_never_go_on_cost_almost_nothing(token_cost):
    assert speedup([with_edits(PASSAGE, 4)], PASSAGE, token_cost) > 0.98


def test_the_longest_match_wins_and_a_draft_ends_at_an_image_or_an_answers_end():
    history = OutputHistory()
    history.add([1, 2, 3, 4, 5, 6, 70, 71])
    history.add([9, 9])
    tokens = [4, 5, 6, 80, -7, 81, 1, 2, 3, 4, 5, 6]
    assert SuffixProposer(len(tokens), history.text).propose(tokens, 9).tokens == [70, 71]
    assert SuffixProposer(len(tokens)).propose(tokens, 9).tokens == [80]


def test_a_prediction_is_followed_from_its_start_and_again_after_a_difference():
    proposer, tokens = SuffixProposer(2, "", PredictedText(PASSAGE).text), [1, 2, 1000]
    assert proposer.propose(tokens, 3).tokens == [1001, 1002, 1003]
    assert proposer.propose([*tokens, 7], 3).tokens == []
    assert proposer.propose([*tokens, 7, 1010, 1011, 1012], 2).tokens == [1013, 1014]


@pytest.mark.parametrize(
    ("answer", "accepted"),
    [([], 0), ([1, 2], 0), ([1, 2, 3, 4], 4), ([1, 2, 3, 9, 4, 5, 6], 6), ([1, 2, 3] * 9, 6)],
)
def test_accepted_prediction_tokens_are_those_in_runs_of_three(answer, accepted):
    assert PredictedText([1, 2, 3, 4, 5, 6]).count_accepted(answer) == accepted
