"""The subnet administrator's client: paths, and the SL that the fabric picks for them."""

from ibpy.sa._client import SAClient
from ibpy.sa._errors import NoPath, SAError, TruncatedTable
from ibpy.sa._groups import Group, JoinState
from ibpy.sa._path_query import service_id
from ibpy.sa._records import ClassPortInfo, MCMemberRecord, NodeRecord, PathRecord, SL2VLRecord

__all__ = [
    "ClassPortInfo",
    "Group",
    "JoinState",
    "MCMemberRecord",
    "NoPath",
    "NodeRecord",
    "PathRecord",
    "SAClient",
    "SAError",
    "SL2VLRecord",
    "TruncatedTable",
    "service_id",
]
