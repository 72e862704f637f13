"""Cells are a sequence's state slots: each lists the blocks of one copy of its recurrent state."""

STATE_CELLS = 64
NO_CELL = -1
SAME_SEQUENCE = -2
"""In place of the cell that a row's state is read from: it goes on from the row before."""
