-- The call paths that take the most CPU time, by their last two functions.
select array_to_string(list_reverse(functions[1:2]), ' > ') as path,
       round(sum(weight) / 1e9, 2) as seconds,
       count(distinct node) as nodes
from 'samples/*.parquet' join 'stacks/*.parquet' using (recording, stack_id)
where event = 'cpu-clock'
group by all
order by seconds desc
limit 5;
