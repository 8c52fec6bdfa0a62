"""The limits that 32-bit ids set. docs/getting-started.md says what happens past each."""

# Rows that int32 ids can name. It leaves room for the padding mark, and for a bad id at either end.
MAX_ROWS = 2**31 - 2

# Lookups, or rows over all batches, that one call can number.
MAX_COUNT = 2**31 - 1
