from inferbus.bus.nats.pacing import MAX_GROUP, GroupSize, PullWindow


def test_requests_share_a_message_only_when_the_fleet_answers_quickly():
    sizes = []
    for answered_in_a_second in (20, 1000, 1_000_000):
        group = GroupSize()
        group.answered = answered_in_a_second
        sizes.append(group.at(now=1))
    assert sizes == [1, 20, MAX_GROUP]


def test_a_pull_asks_only_for_the_room_that_is_left():
    window = PullWindow(4)
    assert [window.top_up(held=0), window.top_up(held=0)] == [4, 0]
    for _ in range(4):
        window.received(1)
    assert [window.top_up(held=4), window.top_up(held=1)] == [0, 3]
