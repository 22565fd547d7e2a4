"""An allow-list of imports, as a contract for import-linter, whose own contracts can only forbid."""

import sys

from importlinter import Contract, ContractCheck, fields, output


def _is_within(module, packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


class AllowedImports(Contract):
    """The source modules import only the allowed ones and the standard library."""

    source_modules = fields.SetField(subfield=fields.StringField())
    allowed_modules = fields.SetField(subfield=fields.StringField())

    def check(self, graph, verbose):
        allowed = self.allowed_modules | sys.stdlib_module_names
        sources = [module for module in graph.modules if _is_within(module, self.source_modules)]
        illegal = [
            f"{source} -> {imported}"
            for source in sources
            for imported in graph.find_modules_directly_imported_by(source)
            if not _is_within(imported, allowed)
        ]
        return ContractCheck(kept=not illegal, metadata={"illegal": sorted(illegal)})

    def render_broken_contract(self, check):
        for line in check.metadata["illegal"]:
            output.print_error(line)
