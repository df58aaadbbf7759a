from llmc.runtime.drafting import Drafter


def test_new_text_gets_no_draft():
    assert Drafter().propose(list(range(50)), 8) == []


def test_a_longer_match_earns_a_longer_draft():
    text, drafter = list(range(50)), Drafter()
    assert drafter.propose([*text, 10, 11, 12], 8) == [13, 14, 15]
    assert drafter.propose([*text, *range(10, 30)], 8) == list(range(30, 38))


def test_the_longest_match_wins_over_the_latest():
    assert Drafter().propose([9, 1, 2, 3, 4, 0, 1, 2, 3, 5, 9, 1, 2, 3], 1) == [4]


def test_after_misses_only_a_long_match_is_drafted():
    text, drafter = list(range(50)), Drafter()
    for _ in range(3):
        drafter.record(drafted=3, accepted=0)
    assert drafter.propose([*text, *range(10, 15)], 8) == []
    assert drafter.propose([*text, *range(10, 22)], 2) == [22, 23]
