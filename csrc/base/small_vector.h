// A vector of plain values that needs no heap while it is short. Planning makes several for every
// piece of a copy, and allocating them would take longer than the rest of it.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <memory>

namespace gpuops {

template <class T, size_t InlineCount>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SmallVector() {}
  SmallVector(const T* first, const T* last) { append(first, last); }
  SmallVector(std::initializer_list<T> values) { append(values.begin(), values.end()); }
  SmallVector(const SmallVector& other) { append(other.begin(), other.end()); }

  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) size_ = 0, append(other.begin(), other.end());
    return *this;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](size_t i) { return data_[i]; }
  const T& operator[](size_t i) const { return data_[i]; }
  T& back() { return data_[size_ - 1]; }

  void reserve(size_t count) {
    if (count <= capacity_) return;
    capacity_ = std::max(count, 2 * capacity_);
    std::unique_ptr<T[]> grown(new T[capacity_]);
    std::copy(begin(), end(), grown.get());
    heap_ = std::move(grown);
    data_ = heap_.get();
  }

  void push_back(T value) {
    reserve(size_ + 1);
    data_[size_++] = value;
  }

  // The values must not lie in this vector.
  void append(const T* first, const T* last) {
    reserve(size_ + (last - first));
    size_ = std::copy(first, last, end()) - begin();
  }

  void pop_front() {
    for (size_t i = 1; i < size_; ++i) data_[i - 1] = data_[i];
    --size_;
  }

  void clear() { size_ = 0; }

 private:
  T inline_[InlineCount];
  std::unique_ptr<T[]> heap_;
  T* data_ = inline_;
  size_t size_ = 0, capacity_ = InlineCount;
};

}  // namespace gpuops
