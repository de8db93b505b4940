"""Run as a cell: makes random object graphs, and describes their shape, sharing included."""

import collections
import random


class Thing:
    pass


class Keyed:
    def __hash__(self):
        return hash(self.key)


class Broken:
    """Saves, and doesn't load."""

    def __reduce__(self):
        return (int, ("broken",))


def make_roots(seed, poison=None):
    rng = random.Random(seed)
    nodes = [
        rng.choice([list, dict, set, Thing, Keyed, collections.deque])() for _ in range(rng.randint(1, 60))
    ]
    keys = [node for node in nodes if isinstance(node, Keyed)]
    for number, node in enumerate(keys):
        node.key = number
    sharing = rng.choice([0.01, 0.1, 0.5])
    leaves = [[number] for number in range(50)]

    def pick(depth=2):
        if rng.random() < sharing:
            return poison() if poison and rng.random() < 0.02 else rng.choice(nodes)
        if depth and rng.random() < 0.3:
            return rng.choice([list, tuple])(pick(depth - 1) for _ in range(rng.choice([0, 1, 2, 2, 2, 33])))
        return rng.choice(
            [None, rng.random(), rng.getrandbits(70), str(rng.random()), b"b", rng.choice(leaves)]
        )

    for node in nodes:
        for number in range(rng.choice([0, 1, 3, 3, 40])):
            if isinstance(node, set):
                node.update(rng.sample(keys, min(len(keys), 1)))
            elif isinstance(node, dict):
                node[rng.choice([number, f"k{number}", *keys[:1]])] = pick()
            elif isinstance(node, Thing | Keyed):
                setattr(node, f"a{number}", pick())
            else:
                node.append(pick())
    return {f"root_{seed}_{number}": (pick(), rng.choice(nodes))[number % 2] for number in range(6)}


def parts_of(node):
    if isinstance(node, dict):
        return [part for item in node.items() for part in item]
    if isinstance(node, set):
        assert all(key in node for key in node)
        return sorted(node, key=hash)
    if isinstance(node, Thing | Keyed):
        return parts_of(vars(node))
    return list(node) if isinstance(node, list | tuple | collections.deque) else None


def describe(roots):
    numbers, shape, pending = {}, [], list(roots)
    while pending:
        node = pending.pop()
        if id(node) in numbers:
            shape.append(f"again {numbers[id(node)]}")
        elif (parts := parts_of(node)) is None:
            shape.append(repr(node) if type(node).__name__ not in ("generator", "Broken") else "poison")
        else:
            numbers[id(node)] = len(numbers)
            shape.append(f"{type(node).__name__} {len(parts)}")
            pending += parts
    return shape
