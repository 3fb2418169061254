-- Where a node spends more CPU time than the fleet's median.
with spent as (
    select node, function, sum(weight) / 1e9 as seconds
    from 'samples/*.parquet'
    where event = 'cpu-clock'
    group by all
),
-- A node that never ran a function counts as zero in its median.
compared as (
    select node, function, coalesce(seconds, 0) as own,
           median(coalesce(seconds, 0)) over (partition by function) as usual
    from (select node from 'nodes/*.parquet' where status <> 'missing')
    cross join (select distinct function from spent)
    left join spent using (node, function)
)
select node, function, round(own, 2) as seconds, round(own - usual, 2) as excess
from compared
order by own - usual desc
limit 3;
