#pragma once

namespace hotpass {

/// While it lives, long work on this thread calls `check` about ten times a second. To stop the
/// work, `check` throws something that is not an `Error`.
class Interruptible {
public:
  using Check = void (*)();

  explicit Interruptible(Check check);
  ~Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

private:
  Check outer_;
};

/// A place where the work may be stopped. Cheap enough for inner loops; no lock may be held.
void allow_interrupt();

} // namespace hotpass
