"""`count-token bench`: benchmarks that call the same pipelines as users do."""
