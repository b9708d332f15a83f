"""Properties of prefix trees and of their partition over ranks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from grpojob.models.prefix_tree import pack_trees, partition_trees

# 256 and 1 differ in their order as bytes and as integers.
sequence_lists = st.lists(
    st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8).map(lambda ids: np.array(ids, np.int32)),
    min_size=1,
    max_size=10,
)


@given(sequence_lists, st.integers(0, 40))
def test_every_sequence_is_one_path_with_its_own_positions(sequences, max_tokens):
    trees = list(pack_trees(sequences, max_tokens))
    assert sorted(index for tree in trees for index in tree.paths) == list(range(len(sequences)))
    for tree in trees:
        assert len(tree) <= max_tokens or len(tree.paths) == 1
        for index, path in tree.paths.items():
            assert tree.tokens[path].tolist() == sequences[index].tolist()
            assert tree.positions[path].tolist() == list(range(len(path)))


@given(sequence_lists)
def test_each_distinct_prefix_is_one_node(sequences):
    (tree,) = pack_trees(sequences, 1000)
    assert len(tree) == len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})


@given(sequence_lists, st.integers(0, 40))
def test_ends_identify_exactly_the_ancestors(sequences, max_tokens):
    for tree in pack_trees(sequences, max_tokens):
        for path in tree.paths.values():
            for depth, node in enumerate(path):
                assert [other for other in range(node + 1) if node < tree.ends[other]] == path[: depth + 1].tolist()


@given(st.lists(st.integers(1, 50), max_size=30), st.integers(0, 200), st.integers(1, 5))
def test_partition_gives_ranks_equal_tree_counts_and_balanced_token_counts(lengths, max_tokens, dp_size):
    sequences = [np.full(length, index, np.int32) for index, length in enumerate(lengths)]
    partitions = [partition_trees(sequences, max_tokens, dp_rank, dp_size) for dp_rank in range(dp_size)]
    all_trees = [tree for trees in partitions for tree in trees]
    assert len({len(trees) for trees in partitions}) == 1
    assert sorted(index for tree in all_trees for index in tree.paths) == [*range(len(lengths))]
    assert all(len(tree) <= max_tokens or len(tree.paths) <= 1 for tree in all_trees)
    if lengths and dp_size > 1:  # no tree exceeds the mean size by more than one sequence
        assert max(map(len, all_trees)) <= sum(lengths) / len(all_trees) + max(lengths)
