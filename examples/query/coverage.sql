-- What each node covered, and how far its clock can be trusted.
select node, status, round(covered_ns / 1e9, 2) as covered_seconds, samples, lost_samples,
       round(clock_error_ns / 1e3) as clock_bound_us
from 'nodes/*.parquet'
order by node_index;
