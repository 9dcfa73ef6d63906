#include "ops/table.h"

#include "ops/scans.h"

#include "ops/float8.h"

namespace hotpass {

void OperatorTable::insert(std::string_view names, const Rule& rule, std::string_view suffix) {
  while (!names.empty()) {
    std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    std::string full =
        name.starts_with("hotpass.") || name.starts_with("prims.") ? str(name) : str("aten.", name);
    full.insert(std::min(full.find('.', full.find('.') + 1), full.size()), suffix);
    HOTPASS_ASSERT(rules_.emplace(full, rule).second, full, " has two rules");
  }
}

void OperatorTable::add_view(std::string_view names, const Decomposition& decompose) {
  insert(names, {decompose, true});
  insert(names, {decompose}, "_copy");
}

const Rule* OperatorTable::find(std::string_view name) const {
  auto found = rules_.find(name);
  if (found == rules_.end()) found = rules_.find(name.substr(0, name.rfind('.')));
  return found == rules_.end() ? nullptr : &found->second;
}

const OperatorTable& operators() {
  static const OperatorTable table = [] {
    OperatorTable all;
    for (auto* add :
         {add_pointwise,   add_activations, add_creation,   add_views,  add_assembly,
          add_indexing,    add_windows,     add_reductions, add_scans,  add_normalization,
          add_image_norms, add_convolution, add_resizing,   add_random, add_losses,
          add_lists,       add_experts,     add_matmul,     add_float8, add_attention}) {
      add(all);
    }
    return all;
  }();
  return table;
}

Results decompose(const Rule& rule, const Call& call) {
  for (const Value& result : call.node.results) {
    if (!result.type.has_elements() && result.type.kind != Type::none)
      refuse("it gives no plain tensor");
  }
  if (!rule.is_view) refuse_float8_arithmetic(call);
  Results results = rule.decompose(call);
  if (call.node.name.starts_with("aten."))
    call.refuse_unread_settings(); // Ours are as we made them.
  if (results.size() != call.node.results.size()) refuse("it has other results than its rule");
  for (size_t k = 0; k < results.size(); ++k) {
    const Type& type = call.out(k);
    Tensor& result = results[k];
    if (!call.wants(k)) {
      result = {};
      continue;
    }
    if (!result || result.device() != type.device) refuse("its rule does not give that result");
    result = convert_as_torch(result, type.dtype, call.decomposer.options);
    result =
        result.rank() > type.rank() ? result.reshape(type.sizes) : result.broadcast(type.sizes);
  }
  return results;
}

} // namespace hotpass
