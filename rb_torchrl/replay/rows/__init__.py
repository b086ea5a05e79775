"""Reading rows: checking and copying them, their groups, and their causes and outcomes."""
