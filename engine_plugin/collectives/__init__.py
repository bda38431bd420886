"""Each collective checks its arguments, picks its launches and supplies its self-test."""
