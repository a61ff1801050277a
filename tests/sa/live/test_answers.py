"""What OpenSM answers, checked against saquery and the lab's policy."""

import json
import os
import re
import subprocess
import sys

import pytest

import ibpy
from ibpy import mad
from ibpy.cli.path import command
from ibpy.lab._process import find_program
from ibpy.mad._ports import check_access
from ibpy.sa import (
    ClassPortInfo,
    JoinState,
    MCMemberRecord,
    NodeRecord,
    NoPath,
    PathRecord,
    SAClient,
    SAError,
    TruncatedTable,
)
from ibpy.verbs._path import GBPS_BY_CODE, MTU_BY_CODE
from tests.lab.ibsim.support import on

HOSTS = "mgmt", "node1", "node2", "node3", "storage", "slow"
GIDS = {host: f"fe80::2:c903:0:{number}1" for number, host in enumerate(HOSTS, 1)}
RULES = [
    {},
    {"service_id": 0x01061388},
    {"service_id": 0x01061770},
    {"qos_class": 8},
    {"pkey": 0x8010},
    {"pkey": 0x8020},
]
ASK = """if True:
    import json, sys
    from ibpy.sa import NoPath, SAClient
    with SAClient(timeout=60) as sa:
        paths = sa.paths([tuple(item) for item in json.loads(sys.argv[1])])
    print(json.dumps([
        None if isinstance(p, NoPath)
        else [p.dlid, p.slid, p.sl, p.mtu, p.rate_gbps, p.packet_lifetime, p.pkey & 0x7FFF]
        for p in paths
    ]))
"""


def saquery(host, *arguments):
    program = find_program("saquery", "infiniband-diags")
    output = subprocess.check_output([program, "-t", "20000", *arguments], env=on(host), text=True)
    return dict(re.findall(r"(\w+)\.\.+(\S+)", output))


def saquery_path(source, dgid, rule):
    options = [f"--{name}={value:#x}" for name, value in ({"pkey": 0xFFFF} | rule).items()]
    if not (shown := saquery(source, "PR", "--sgid", GIDS[source], "--dgid", dgid, *options)):
        return None
    names = "dlid", "slid", "sl", "mtu", "rate", "pkt_life", "pkey"
    dlid, slid, sl, mtu, rate, life, pkey = (int(shown[name], 0) for name in names)
    return [
        dlid,
        slid,
        sl,
        MTU_BY_CODE[mtu % 64],
        GBPS_BY_CODE[rate % 64],
        life % 64,
        pkey % 0x8000,
    ]


@pytest.mark.parametrize("source", HOSTS)
def test_every_pair_and_rule_agrees_with_saquery(source):
    wanted = [(dgid, rule) for dgid in GIDS.values() for rule in RULES]
    ours = subprocess.check_output([sys.executable, "-c", ASK, json.dumps(wanted)], env=on(source))
    theirs = [saquery_path(source, *item) for item in wanted]
    assert json.loads(ours) == theirs
    assert {path[2] for path in theirs if path} >= {0, 1, 2, 5, 6}


@pytest.mark.parametrize(
    ("dest", "options", "sl", "vl"),
    [
        ("node3", {}, 0, 0),
        ("node3", {"service_id": "0x010613eb"}, 1, 3),
        ("node3", {"qos_class": 8}, 2, 1),
        ("node3", {"pkey": "0x0010"}, 3, 2),
        ("node2", {"pkey": 0x8020}, 4, 2),
        ("storage", {}, 5, 1),
        ("node3", {"service_id": ibpy.sa.service_id(6000)}, 6, 3),
    ],
)
def test_the_policy_picks_the_sl_and_the_sm_its_vl(sa, dest, options, sl, vl):
    path = sa.path(dest, **options)
    assert (path.sl, path.sl_source, sa.vl(path)) == (sl, "sa", vl)


def test_every_kind_of_destination_is_the_same_port(sa):
    node_guid, port_guid = "0x0002c90300000040", "0002:c903:0000:0041"
    assert len({*sa.paths([GIDS["node3"], 14, "node3", node_guid, port_guid])}) == 1


@pytest.mark.parametrize(
    ("dest", "options"),
    [
        ("fe80::dead", {}),
        (999, {}),
        ("nobody", {}),
        (0xDEADBEEF, {}),
        ("192.0.2.1", {}),
        ("slow", {"pkey": 0x8010}),
        ("storage", {"sl": 1}),
        ("slow", {"rate_gbps": ">=10"}),
        ("node3", {"mtu": ">2048"}),
    ],
)
def test_no_path(sa, dest, options):
    with pytest.raises(NoPath):
        sa.path(dest, **options)


def test_selectors_shape_the_path(sa):
    path = sa.path("node3", mtu="<2048", rate_gbps="<=10")
    assert (path.mtu, path.rate_gbps) == (1024, 10)
    assert (sa.path("node3", mtu="best").mtu, sa.path("slow", mtu=">=2048").rate_gbps) == (
        2048,
        2.5,
    )


def test_records_and_tables(sa):
    assert sa.get(ClassPortInfo).class_version == 2
    node = sa.get(NodeRecord, lid=15)
    assert (node.description, node.port_guid, node.node_type) == ("storage", 0x2C90300000051, 1)
    assert sa.table(NodeRecord, port_guid="0002:c903:0000:0051") == [node]
    assert sa.table(PathRecord, slid=12, dlid=16, pkey=0x8010, numb_path=1) == []
    with pytest.raises(TruncatedTable) as cut:
        sa.table(NodeRecord)
    assert len(cut.value.records) == 1


def test_groups_are_joined_created_and_left(sa):
    broadcast = sa.join("ff12:401b:8010::ffff:ffff")
    assert (broadcast.sl, broadcast.qkey, broadcast.mtu, broadcast.pkey) == (3, 0xB1B, 2048, 0x8010)
    with pytest.raises(SAError, match="ff12:401b:8010::99: insufficient components"):
        sa.join("ff12:401b:8010::99")
    group = sa.join("ff12:401b:8010::99", like=broadcast)
    assert int(saquery("node1", "MCMR", "--mgid", str(group.mgid))["mlid"], 0) == group.mlid
    sa.leave(sa.join(group.mgid, state=JoinState.SEND_ONLY))
    sa.leave(group)
    assert sa.table(MCMemberRecord, mgid=group.mgid) == []


def test_clients_and_raw_agents_share_the_port_under_both_its_names(sa):
    with SAClient("soft0:1") as second, SAClient("ibsim0") as third, mad.open() as port:
        with port.agent(3, 2) as agent:
            request = mad.Mad(3, 2, mad.Method.GET, ClassPortInfo.ATTRIBUTE)
            assert agent.request(request, mad.Address(port.status().sm_lid)).status == 0
        assert [client.path(14).dlid for client in (sa, second, third)] == [14] * 3
    assert check_access() == [("ibsim0:1", None)]


def test_a_client_can_be_made_after_a_chdir(tmp_path, monkeypatch):
    SAClient().close()
    monkeypatch.chdir(tmp_path)
    with SAClient() as sa:
        assert sa.path(14).dlid == 14


def test_the_exit_of_a_forked_child_leaves_its_parent_connected():
    script = """if True:
        import ibpy.sa, os, sys
        with ibpy.sa.SAClient(timeout=20) as sa:
            sa.path("node2")
            if not (child := os.fork()):
                try:
                    sa.path("node2")
                except ibpy.ClosedError:
                    sys.exit(7)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), sa.path("storage").sl)"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"7 5\n"


def test_a_forked_child_is_told_to_spawn(sa):
    if (child := os.fork()) == 0:
        try:
            SAClient()
        except ibpy.ClosedError as error:
            os._exit("spawn" not in str(error))
        finally:
            os._exit(2)
    assert (os.waitpid(child, 0)[1], sa.path(14).dlid) == (0, 14)


def test_the_command_shows_the_sl_its_source_and_its_vl(capsys):
    command.main(["node3", "--qos-class", "8"], standalone_mode=False)
    shown = capsys.readouterr().out
    assert re.search(r"^SL +2, chosen by the subnet administrator *\nVL +1 *$", shown, re.MULTILINE)
    command.main(["node3", "--service-id", "0x1061770", "--json"], standalone_mode=False)
    expected = {
        "sl": 6, "sl_source": "sa", "vl": 3, "mtu": 1024, "rate_gbps": 10, "dlid": 14,
        "dgid": GIDS["node3"], "pkey": 0xFFFF,
    }  # fmt: skip
    assert json.loads(capsys.readouterr().out).items() >= expected.items()
