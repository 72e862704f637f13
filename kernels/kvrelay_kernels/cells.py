"""A sequence's block table lists each of its recurrent states in a numbered cell."""

STATE_CELLS = 64
NO_CELL = -1
SAME_SEQUENCE = -2
"""In place of the cell that a row's state is read from: it goes on from the row before."""
