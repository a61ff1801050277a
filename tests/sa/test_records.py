"""Records and messages: the recorded exchanges with OpenSM, and bytes that make no sense."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibpy
from ibpy.mad import Mad, Method
from ibpy.sa import (
    ClassPortInfo,
    MCMemberRecord,
    NodeRecord,
    PathRecord,
    SAError,
    SL2VLRecord,
    TruncatedTable,
    _messages,
    service_id,
)
from ibpy.sa._path_query import PathQuery, decode_path
from ibpy.verbs._path import GBPS_BY_CODE, MTU_BY_CODE
from tests.sa.fake_sa import gid_of, reply

RECORDS = PathRecord, MCMemberRecord, NodeRecord, SL2VLRecord, ClassPortInfo
METHODS = {"Get": Method.GET, "Set": Method.SET, "GetTable": 0x12, "Delete": Method.DELETE}
OUR_NAMES = {"tclass": "traffic_class", "resp_time_value": "response_time"}


def value_of(recorded):
    if isinstance(recorded, str):
        return ibpy.Gid(recorded) if ":" in recorded else int(recorded, 16)
    return recorded


def ours(recorded):
    return {OUR_NAMES.get(name, name): value_of(value) for name, value in recorded.items()}


def decoded(case, record):
    """What we make of the recorded reply, under the names of the recorded values."""
    response = bytes.fromhex(case["response_hex"])[: case["response_length"]]
    try:
        if case["method"] == "GetTable":
            found = _messages.table(response, False, record, "it")
        else:
            found = [_messages.one(response, record, "it")]
    except SAError as error:
        return {"status": error.status}
    values = {"status": 0, "records": len(found)} | (dataclasses.asdict(*found) if found else {})
    if found and record is PathRecord:
        path = decode_path(response, "sa")
        return values | {"mtu_bytes": path.mtu, "rate_gbps": path.rate_gbps}
    codes = values.get("mtu"), values.get("rate")
    return values | {
        "mtu_bytes": MTU_BY_CODE.get(codes[0]),
        "rate_gbps": GBPS_BY_CODE.get(codes[1]),
    }


def test_every_recorded_exchange_encodes_and_decodes(shared_file):
    cases = json.loads(shared_file("sa-lab/vectors.json").read_text())["cases"]
    assert len(cases) == 27
    for case in cases:
        (record,) = (record for record in RECORDS if record.__name__ == case["attribute"])
        request = _messages.request(METHODS[case["method"]], record, ours(case["query"]))
        recorded = bytes.fromhex(case["request_hex"])
        assert request == recorded[:8] + bytes(8) + recorded[16:], case["name"]
        del case["expected"]["status_name"]
        expected, found = ours(case["expected"]), decoded(case, record)
        assert {name: found.get(name) for name in expected} == expected, case["name"]


@pytest.mark.parametrize("record", RECORDS)
@given(data=st.binary(min_size=108, max_size=108))
def test_a_record_survives_packing(record, data):
    first = record.unpack(data[:44] + bytes(byte % 128 for byte in data[44:]))
    assert record.unpack(first.pack()) == first


def response_with(*records, method=Method.GET):
    return reply(Mad(3, 2, method, records[0].ATTRIBUTE), *records).pack()


@given(st.binary(min_size=64, max_size=64), st.integers(1, 5))
def test_the_quick_path_decoder_agrees_with_the_plain_one(data, mtu):
    record = PathRecord.unpack(data)
    record = dataclasses.replace(record, mtu=mtu, pkey=record.pkey | 1, dlid=record.dlid | 1)
    names = {field.name for field in dataclasses.fields(ibpy.Path)}
    names -= {"sl_source", "mtu", "rate_gbps"}
    assert decode_path(response_with(record), "sa") == ibpy.Path(
        **{name: getattr(record, name) for name in names},
        sl_source="sa",
        mtu=MTU_BY_CODE[mtu],
        rate_gbps=GBPS_BY_CODE.get(record.rate),
    )


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "service_id": st.integers(0, 2**64 - 1),
            "qos_class": st.integers(0, 4095),
            "traffic_class": st.integers(0, 255),
            "sl": st.integers(0, 15),
            "mtu": st.sampled_from([256, "<4096", "best"]),
            "rate_gbps": st.sampled_from([2.5, ">=100"]),
            "packet_lifetime": st.integers(0, 63),
        },
    ),
    st.sampled_from([{"dlid": 7}, {"dgid": gid_of(7)}]),
)
def test_the_quick_path_encoder_agrees_with_the_plain_one(options, to):
    query = PathQuery.parse(7, options)
    components = {"sgid": gid_of(2), "pkey": 0x8010, "reversible": 1, "numb_path": 1}
    assert query.message(gid_of(2), 0x8010, *to.values()) == _messages.request(
        Method.GET, PathRecord, components | query.components | to
    )


@pytest.mark.parametrize(
    ("options", "selector", "code"),
    [
        ({"mtu": 2048}, 2, 4),
        ({"mtu": " > 1024"}, 0, 3),
        ({"mtu": ">=1024"}, 0, 2),
        ({"mtu": "<=1024"}, 1, 4),
        ({"mtu": "BEST"}, 3, 1),
        ({"rate_gbps": 2.5}, 2, 2),
        ({"rate_gbps": ">=10"}, 0, 5),  # the codes are not in the order of speed
        ({"packet_lifetime": "<19"}, 1, 19),
    ],
)
def test_selectors(options, selector, code):
    assert list(PathQuery.parse(7, options).components.values()) == [selector, code]


def test_a_selector_that_everything_meets_is_left_out():
    assert PathQuery.parse(7, {"mtu": ">=256", "rate_gbps": "<=1200"}).components == {}


def test_service_ids_are_those_of_rdma_cm():
    assert (service_id(5000), service_id(53, "udp")) == (0x01061388, 0x01110035)


def test_sl2vl_has_the_even_sl_in_the_high_nibble():
    assert SL2VLRecord(table=bytes.fromhex("03122130ffffffff")).vls[:9] == (
        (0, 3, 1, 2, 2, 1, 3, 0, 15)
    )


def test_a_table_without_rmpp_is_trusted_only_while_it_leaves_room():
    paths = [PathRecord(dlid=lid) for lid in (1, 2, 3)]
    assert _messages.table(response_with(*paths[:2]), False, PathRecord, "it") == paths[:2]
    assert _messages.table(response_with(*paths), True, PathRecord, "it") == paths
    with pytest.raises(TruncatedTable, match="may have been cut after 2 records") as cut:
        _messages.table(response_with(*paths), False, PathRecord, "it")
    assert cut.value.records == paths[:2]


@pytest.mark.parametrize("record", RECORDS)
@given(body=st.binary(max_size=400), stride=st.integers(0, 20), cut=st.integers(24, 500))
def test_a_senseless_reply_gives_records_or_an_sa_error(record, body, stride, cut):
    data = (bytes(20) + stride.to_bytes(2) + bytes(10) + body)[: cut - 24]
    response = Mad(3, 2, 0x81, record.ATTRIBUTE, data).pack()
    readers = [
        lambda: [_messages.one(response, record, "it")],
        lambda: _messages.table(response, True, record, "it"),
        lambda: _messages.table(response, False, record, "it"),
        lambda: [decode_path(response, "sa")],
    ]
    for read in readers:
        try:
            found = read()
        except SAError:
            continue
        assert len(found) * record.SIZE <= len(body)
