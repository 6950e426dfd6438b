// The storages of new results. Most die before the cut, so one gets its `Buffer` only if it is
// alive then, or if Python asks for it sooner. Until then it is "bare".
#pragma once

#include <deque>

#include "objects.h"

namespace torch_lazy {

// An address is never read. Python's are below these, and no two ranges overlap.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 62, kLastAddress = kFirstAddress * 2;

struct ResultStorage final : c10::StorageImpl {
  ResultStorage(const Layout& layout, c10::Device device)
      : StorageImpl(use_byte_size_t(), layout.nbytes, c10::DataPtr(nullptr, device), nullptr,
                    false),
        layout(layout.object) {
    static uintptr_t next = kFirstAddress;
    if (next >= kLastAddress) next = kFirstAddress;
    set_data_ptr_noswap(c10::DataPtr(reinterpret_cast<void*>(next), this, mark, device));
    next += (layout.nbytes | 63) + 1;
  }

  static void mark(void*) {}

  // Resizing swaps a storage's pointer into another, so the mark alone would not do.
  static ResultStorage* if_bare(c10::StorageImpl* storage) {
    const c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
    if (data.get_deleter() != mark || data.get_context() != storage) return nullptr;
    auto* result = static_cast<ResultStorage*>(storage);
    return result->tape ? result : nullptr;
  }

  PyObject* tape =
      nullptr;  // While it is bare. `bare_results` keeps that alive, and so the layout.
  PyObject* layout;
  int64_t slot = -1;
};

// Autograd adds gradients in place where a storage has one user. Python's never have, so to make
// the same tapes this is a strong reference.
struct BareResult {
  c10::intrusive_ptr<ResultStorage> storage;
  Ref tape;
};

inline auto& bare_results = *new std::deque<BareResult>;

// It frees a recent one that has died, whose memory is then reused while it is in the cache.
inline void keep_bare(const c10::intrusive_ptr<ResultStorage>& storage) {
  constexpr size_t kAge = 24;
  bare_results.push_back({storage, Ref::to(storage->tape)});
  if (bare_results.size() <= kAge) return;
  auto& older = bare_results[bare_results.size() - 1 - kAge].storage;
  if (older.use_count() == 1) older.reset();
}

// Hold the tape's lock.
inline void give_buffer(const c10::intrusive_ptr<ResultStorage>& storage) {
  if (!storage->tape) return;
  NoCollection no_collection;
  Ref tape = Ref::to(storage->tape), wrapped(THPStorage_Wrap(c10::Storage(storage)));
  Ref buffer = call(py->buffer.type, storage->layout, py->tape.device(tape));
  if (!storage->tape) return;  // A signal's handler has cut meanwhile.
  Ref slot = integer(storage->slot), weak(PyWeakref_NewRef(buffer, nullptr));
  checked(PyDict_SetItem(py->tape.buffers(tape), slot, weak));
  checked(PyObject_SetAttr(wrapped, py->lazy_buffer_name, buffer));
  py->buffer.slot.set(buffer, slot);
  storage->tape = nullptr;
}

// Of every tape. Python code runs in between, and may record or come here again.
inline void give_buffers() {
  while (!bare_results.empty()) {
    BareResult first = std::move(bare_results.front());
    bare_results.pop_front();
    if (first.storage.use_count() <= 1 || !first.storage->tape) continue;
    // Its Python object counts as a user, even if nothing else holds that.
    c10::weak_intrusive_ptr<ResultStorage> weak(first.storage);
    first.storage.reset();
    if ((first.storage = weak.lock())) {
      bare_results.push_front(first);
      give_buffer(first.storage);
    }
  }
}

// Whether the storage was bare, and has now been given its buffer.
inline bool give_buffer_to(PyObject* wrapped) {
  auto* storage = ResultStorage::if_bare(unwrap<c10::Storage>(wrapped).unsafeGetStorageImpl());
  if (storage) give_buffer(c10::intrusive_ptr<ResultStorage>::reclaim_copy(storage));
  return storage;
}

// The buffer of a storage that is not bare, or null if it has none.
inline PyObject* buffer_of(c10::StorageImpl* storage) {
  PyObject* wrapped = storage->pyobj_slot()->load_pyobj();
  if (!wrapped) return nullptr;
  NoCollection no_collection;
  return PyDict_GetItem(Ref(PyObject_GenericGetDict(wrapped, nullptr)), py->lazy_buffer_name);
}

}  // namespace torch_lazy
