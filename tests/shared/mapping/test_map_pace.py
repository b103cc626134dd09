"""`Pace` against a simulated fleet, on a clock of its own."""

import heapq

import pytest

from inferbus.mapping.pace import MIN_REQUESTS, Pace

ROW_BYTES = 100
SECONDS = 30

BACKGROUND_REQUEST_S = 0.04


def simulate(workers, batch_s, row_s, max_rows, network_s=0.002):
    """The requests of the run's second half, as rows and seconds from sending to answer."""
    pace, now, free_at, flying, settled = Pace(BACKGROUND_REQUEST_S, 0), 0.0, [0.0] * workers, [], []
    unanswered = 0
    while now < SECONDS:
        while len(flying) < MIN_REQUESTS or unanswered * ROW_BYTES < pace.window_weight:
            rows = max(1, min(max_rows, int(pace.request_weight // ROW_BYTES)))
            done_at = max(heapq.heappop(free_at), now + network_s) + batch_s + rows * row_s
            heapq.heappush(free_at, done_at)
            heapq.heappush(flying, (done_at + network_s, now, rows))
            unanswered += rows
        now, sent_at, rows = heapq.heappop(flying)
        unanswered -= rows
        pace.answered(rows, rows * ROW_BYTES, now - sent_at, batch_s + rows * row_s, now)
        if now > SECONDS / 2:
            settled.append((rows, now - sent_at))
    return settled


@pytest.mark.parametrize(("workers", "network_s"), [(1, 0.002), (8, 0.002), (40, 0.002), (8, 0.15)])
def test_the_window_keeps_any_fleet_busy_without_a_long_queue(workers, network_s):
    requests = simulate(workers, 0.02, 0.002, 8, network_s)
    assert sum(rows for rows, _ in requests) / (SECONDS / 2) > 0.95 * workers * 8 / 0.036
    assert max(trip_s for _, trip_s in requests) < 0.6 + 6 * network_s


def test_requests_stay_within_their_time_though_the_model_takes_more_rows():
    sizes = sorted(rows for rows, _ in simulate(1, 0.001, 0.004, 512))
    assert 7 <= sizes[len(sizes) // 2] <= sizes[len(sizes) * 95 // 100] <= BACKGROUND_REQUEST_S / 0.004


def test_a_batch_that_is_slow_whatever_its_size_is_filled():
    assert {rows for rows, _ in simulate(1, 0.2, 0.0001, 64)} == {64}


def test_rows_that_are_each_slow_go_alone():
    sizes = [rows for rows, _ in simulate(1, 0, 0.1, 64)]
    assert sizes.count(1) > 0.95 * len(sizes)
