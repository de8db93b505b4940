from fabric_kernel.gauges import Gauges


def test_each_transfer_has_a_line_with_its_bytes_rate_and_time_left():
    now = [0.0]
    gauges = Gauges(lambda: now[0])
    for second in range(1, 7):
        now[0] = second
        gauges.update("Sending files", second * 4e6, 64e6)
        gauges.update(f"Loading 'v{second}'", second * 1e6, 606e6)
    assert gauges.read() == [
        ("Sending files: 24 MB of 64 MB, 4.0 MB/s, 10 s left", 0.375),
        ("Loading 'v6': 6.0 MB of 606 MB, 1.0 MB/s, 10 min left", 6 / 606),
    ]
    gauges.update("Sending files", 64e6, 64e6)
    gauges.update("Starting the kernel")
    assert [reading.text[:9] for reading in gauges.read()] == ["Loading '", "Starting "]
    now[0] += 60
    assert gauges.read() == [("Starting the kernel", None)]
