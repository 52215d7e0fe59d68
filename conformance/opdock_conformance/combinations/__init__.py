"""The dimensions of a call, the rows that cover their combinations, and the case of each row."""
