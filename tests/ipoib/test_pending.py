from ibpy.ipoib import _pending
from ibpy.ipoib._pending import Pending


def test_items_come_back_in_order_and_one_key_has_a_limit():
    pending = Pending()
    held = [number for number in range(200) if pending.hold("a", number, 1)]
    assert pending.take("a") == held == list(range(_pending.MOST_PER_KEY))
    assert (pending.take("a"), len(pending)) == ([], 0)


def test_a_flood_leaves_room_for_others_and_gives_back_what_it_took():
    pending = Pending()
    for _ in range(2):
        assert (
            sum(pending.hold("flood", None, 2**16) for _ in range(99)) == _pending.MOST_BYTES >> 17
        )
        assert pending.hold("other", None, 2**16)
        pending.take("flood"), pending.take("other")


def test_many_keys_have_a_limit():
    pending = Pending()
    assert sum(pending.hold(key, None, 1) for key in range(2**16)) == _pending.MOST_ITEMS
