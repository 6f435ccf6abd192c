from unittest import mock

import pytest

from vgpu_api.client import server_clock
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import duration

NINE = 1804237200


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        pytest.param({}, 5, id="without a date it is our own"),
        pytest.param({0: "yesterday"}, 5, id="an unreadable date is ignored"),
        pytest.param({0: "09:00:00"}, NINE + 100, id="it runs on between answers"),
        pytest.param({0: "09:00:00", 9.5: "09:00:10"}, NINE + 100.5, id="a prompt date counts"),
        pytest.param({0: "09:00:00", 10.5: "09:00:10"}, NINE + 100, id="a late date does not"),
        pytest.param({0: "09:00:00", 70: "09:00:10"}, NINE + 40, id="it can be set back"),
    ],
)
def test_the_time_is_the_servers(dates, expected):
    clock = server_clock.ServerClock()
    with mock.patch.object(server_clock, "time") as time:
        for time.monotonic.return_value, date in dates.items():
            clock.saw(f"Fri, 05 Mar 2027 {date} GMT")
        time.monotonic.return_value, time.time.return_value = 100, 5
        assert clock.now() == expected


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(0, 0), ("0", 0), ("1h30m", 5400), ("1.5m", 90), ("1ms", 1), (".5h", 1800)],
)
def test_a_duration_is_rounded_up_to_seconds(text, seconds):
    assert duration.seconds(text, "f") == duration.seconds(duration.text(seconds), "f") == seconds


@pytest.mark.parametrize("text", [600, "600", "", "1d", "-1s", "10 m", "8761h", "1" * 5000 + "s"])
def test_other_durations_are_refused(text):
    with pytest.raises(InvalidError, match="write a duration"):
        duration.seconds(text, "f")
