_UNSHARDED = "tests/parallel/test_collectives.py::test_collectives_equal_the_unsharded_computation"

ROWS = []
ELSEWHERE = {
    **dict.fromkeys(["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"], _UNSHARDED),
    "print": "tests/runtime/test_eager.py::test_print_runs_once_for_each_step_and_branch_under_derivatives",
    "replica_index": "tests/parallel/test_collectives.py::test_replica_index_is_the_rank_within_the_group",
    "sharded_gather": "tests/parallel/test_sharded.py::test_lookup_equals_the_unsharded_one",
}
