#include "symbolic/complexity.h"

#include "symbolic/internal.h"

namespace hotpass {

int64_t written_length(Expr e) {
  if (e.constant()) return 0;
  static auto& memo = *new Memo<int64_t>;
  return memo(e, 0, [&] {
    int64_t length = 0;
    for (const Term& term : e.terms()) {
      for (const Atom* atom : term.factors) {
        int64_t inner =
            atom->is_leaf() ? 0 : saturating_add(written_length(atom->a), written_length(atom->b));
        length = saturating_add(length, saturating_add(inner, 1));
      }
    }
    return length;
  });
}

} // namespace hotpass
