"""A contract for import-linter: no package of ibpy imports another's private modules."""

from __future__ import annotations

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output

_TESTS = "ibpy._conformance"
_BORDERS = {"_internal", "futures"}  # the runtime's futures are apart since they load slowly


def crosses_border(importer: str, imported: str) -> bool:
    """All the modules of a private package are private."""
    theirs = imported.split(".")[1:]
    if len(theirs) < 2 or importer.split(".")[1:2] == theirs[:1]:
        return False
    is_border = len(theirs) == 2 and theirs[1] in _BORDERS
    return not is_border and any(part.startswith("_") for part in theirs)


class PackageBorders(Contract):
    def check(self, graph: ImportGraph, verbose: bool, **_: object) -> ContractCheck:
        crossings = [
            f"{importer} -> {imported}"
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if crosses_border(importer, imported) and not importer.startswith(_TESTS)
        ]
        return ContractCheck(kept=not crossings, metadata={"crossings": crossings})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for crossing in check.metadata["crossings"]:
            output.print_error(crossing)
