-- What a result adds up to, for the current folder's. `totals.rs` gives the same lines through fleetprof's own reader.
select concat_ws(' ', *columns(*)) as line
from (
    select 'samples', node, event, 'rank=' || rank, 'pod=' || pod, 'container=' || container, 'frame=' || frame,
        'task=' || task, 'wait=' || wait, outer_function, count(*), sum(weight)
    from 'samples/*.parquet' group by all
)
union all select concat_ws(' ', 'stacks', status, count(*), sum(len(functions)))
    from 'samples/*.parquet' join 'stacks/*.parquet' using (stack_id) group by status
union all select concat_ws(' ', 'nodes', node, status, samples, lost_samples, covered_ns) from 'nodes/*.parquet'
union all select concat_ws(' ', 'windows', node, 'rank=' || rank, start_ns, end_ns) from 'windows/*.parquet'
union all select concat_ws(' ', 'events', node, event, method, status, total) from 'events/*.parquet'
union all select concat_ws(' ', 'counters', node, event, 'rank=' || rank, sum(value))
    from 'counters/*.parquet' group by node, event, rank
union all select concat_ws(' ', 'calls', node, function, 'rank=' || rank, sum(calls))
    from 'calls/*.parquet' group by node, function, rank
union all select concat_ws(' ', 'concurrency', node, threads, sum(duration_ns))
    from 'concurrency/*.parquet' group by node, threads
union all select concat_ws(' ', 'regions', node, kind, name, count(*), sum(end_ns - start_ns))
    from 'regions/*.parquet' group by node, kind, name
union all select concat_ws(' ', 'region_times', node, name, sum(count)) from 'region_times/*.parquet' group by node, name
order by line
