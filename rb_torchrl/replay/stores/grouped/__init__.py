"""The store for a numeric tau: Numba, CPU, O(log N) for each row drawn, updated or written.

A draw fades every row of the drawn row's group. So that this costs O(log N), weights are split:

    top tree, 8-ary                 root
                                  /      \\
    a leaf for each group      group A   group B      mass: exp(-group's decay) * its tree's total
                                /  |  \\      |
    group trees, 4-ary       row  row  row   row      mass: exp(stamp) * (priority + eps) ** alpha

A row's stamp is its group's decay at the time of its write. Drawing a row of A raises A's decay,
which changes one leaf of the top tree and nothing below it.
"""

from rb_torchrl.replay.stores.grouped.store import GroupedStore

__all__ = ["GroupedStore"]
