from datetime import date

import pytest

from locas.study.dates import dated


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("Yesterday", "31 December 2030"),
        ("the day before yesterday", "30 December 2030"),
        ("tomorrow", "2 January 2031"),
        ("three days ago", "29 December 2030"),
        ("a couple of weeks ago", "The week of 18 December 2030"),
        ("14 months ago", "November 2029"),
        ("last month", "December 2030"),
        ("a year ago", "2030"),
        ("next year", "2032"),
        ("last friday", "The Friday before 1 January 2031"),
        ("next weekend", "The weekend after 1 January 2031"),
    ],
)
def test_a_relative_time_is_counted_from_the_day_it_was_told(words, meant):
    assert dated(f"Ann sails {words}.", date(2031, 1, 1)) == ("Ann sails .", meant)


@pytest.mark.parametrize("sentence", ["Ann sailed.", "It was the last week of term.", "Yesterday."])
def test_any_other_has_that_day(sentence):
    assert dated(sentence, date.min)[0] == sentence
    assert dated(sentence, date.min)[1].startswith("1 January")
