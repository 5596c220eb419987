// Where one sequence lies in tensors shaped (batch, time, channels).
//
// Without `cu_seqlens`, it is a row of the batch. With it, the batch is packed: the sequences lie
// end to end in one row, number i from token cu_seqlens[i] on, and `time` only bounds their
// lengths. Some may be empty. A launch is still sized for batch x time, and work past a sequence's
// end leaves at once.
#pragma once

struct Sequence {
  long long index, first;  // `first` counts tokens
  int length, time;
  bool is_packed;

  Sequence(long long index, int time, const int* cu_seqlens)
      : index(index),
        first(cu_seqlens ? cu_seqlens[index] : index * time),
        length(cu_seqlens ? cu_seqlens[index + 1] - cu_seqlens[index] : time),
        time(time),
        is_packed(cu_seqlens) {}

  // In a buffer with an entry for each slice of each sequence. A packed sequence may leave one
  // entry unused. `CompiledBackend.num_slices` gives the buffer's size.
  long long first_slice(int slice_length) const {
    if (is_packed) return first / slice_length + index;
    return index * ((time + slice_length - 1) / slice_length);
  }
};
