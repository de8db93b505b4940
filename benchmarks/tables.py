"""A cell that defines `orders(rows, seed)`: a table of times, counters, prices, measurements and names."""

ORDERS = """
import numpy as np, pandas as pd

def orders(rows, seed=0):
    random = np.random.default_rng(seed)
    placed = np.datetime64("2025-03-01", "ns") + random.integers(0, 4, rows).cumsum().astype("m8[s]")
    price = random.gamma(2, 9, rows).round(2)
    count = random.geometric(0.6, rows)
    towns = np.array([f"Depot {number}, north side" for number in range(400)], dtype=object)
    return pd.DataFrame({
        "order": np.arange(10**6, 10**6 + rows),
        "placed": placed,
        "shipped": placed + random.integers(10, 2000, rows).astype("m8[m]"),
        "customer": random.zipf(1.3, rows) % 200_000,
        "count": count,
        "price": price,
        "total": (price * count).round(2),
        "weight": random.lognormal(0, 0.5, rows).round(3),
        "depot": towns[random.zipf(1.4, rows) % len(towns)],
        "state": random.choice(["sent", "returned", "lost"], rows, p=[0.9, 0.09, 0.01]),
    })
"""
