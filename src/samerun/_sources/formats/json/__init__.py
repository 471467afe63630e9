"""JSON: `spans` finds the records, `values` parses them, and `indexing` infers their `types`."""
