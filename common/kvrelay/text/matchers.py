"""Makes llguidance's matchers, with the same limits in a gateway and in a worker.

The Earley parser keeps a row of items for each lexeme, with a few items for each possible next
symbol. A grammar with many alternatives states the row size that it needs on its first line.
Others get llguidance's default limit, which bounds the memory that an ambiguous grammar takes.
"""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_ROW_ITEMS = 2000
_MOST_ROW_ITEMS = 500_000  # llguidance admits no grammar with more symbols.
_ITEMS_PER_OPTION = 6
_ROWS_PER_MASK = 500
_LEXER_FUEL = 5_000_000  # For one mask. The default is too little for a regex that counts words.
_HEADER = "// max_items_in_row: "


def with_room_for(options: int, grammar: str) -> str:
    """Adds that first line. `options` is the most alternatives at any point of the grammar."""
    return f"{_HEADER}{_ROW_ITEMS + _ITEMS_PER_OPTION * options}\n{grammar}"


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    stated = re.match(rf"{_HEADER}(\d+)", grammar)
    row = min(int(stated[1]), _MOST_ROW_ITEMS) if stated else _ROW_ITEMS
    limits = LLParserLimits(
        max_items_in_row=row,
        step_max_items=_ROWS_PER_MASK * row,
        step_lexer_fuel=_LEXER_FUEL,
        verbose_errors=False,
    )
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
