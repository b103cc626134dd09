from ipaddress import ip_network

import pytest

from inferbus.system.errors import Code, InferError
from inferbus_gateway.access.identity import require_trust


def is_trusted(host, header=b"host", networks=()):
    try:
        require_trust("this", host, {header: b"any"}, list(map(ip_network, networks)))
    except InferError as error:
        assert error.code is Code.PERMISSION_DENIED and "--trust-peers" in error.message
        return False
    return True


def test_by_default_only_loopback_is_trusted():
    assert all(map(is_trusted, ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(is_trusted, ["192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1", "fe80::1%eth0", "0.0.0.0"]))


@pytest.mark.parametrize(
    "header", [b"origin", b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-proto", b"x-real-ip"]
)
def test_a_browser_or_proxy_on_loopback_is_trusted_only_by_name(header):
    assert (is_trusted("127.0.0.1", header), is_trusted("127.0.0.1", header, ["127.0.0.1/32"])) == (False, True)


def test_named_networks_widen_the_rule_in_either_address_family():
    hosts = ["192.0.2.7", "::ffff:192.0.2.7", "2001:db8::1", "127.0.0.1", "192.0.2.200"]
    assert [is_trusted(host, networks=["192.0.2.0/25", "2001:db8::/32"]) for host in hosts] == [True] * 4 + [False]
