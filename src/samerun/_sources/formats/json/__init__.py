"""JSON: `spans` finds the records, `values` parses them, and `jsonl` infers their `types`."""
