"""The names that a piece of source code uses."""

import symtable


def global_names(scope: symtable.SymbolTable) -> tuple[set[str], set[str]]:
    """The module-level names that the code reads, and those that it sets."""
    symbols = [symbol for symbol in scope.get_symbols() if symbol.is_global()]
    used = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    assigned = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    for child in scope.get_children():
        more_used, more_assigned = global_names(child)
        used |= more_used
        assigned |= more_assigned
    return used, assigned
