"""What torch's CPU allocator hands out while some work runs."""

from torch.profiler import ProfilerActivity, profile


def peak_bytes(work):
    """The most that `work` holds at once. Tensors that exist beforehand do not count."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = _allocator_events(trace.profiler.kineto_results.experimental_event_tree())
    sizes, held, peak = {}, 0, 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
        if size > 0:
            sizes[address] = size
            held += size
        else:  # by address, because torch also reports what an earlier profile allocated
            held -= sizes.pop(address, 0)
        peak = max(peak, held)
    return peak


def _allocator_events(events):
    for event in events:
        if event.name == "[memory]":
            yield event
        yield from _allocator_events(event.children)
