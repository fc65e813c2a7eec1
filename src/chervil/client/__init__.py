"""The producer's side of a store: from a call to a job record, and from a record to a result."""
