#pragma once

#include "fusion/group.h"

namespace hotpass {

/// For each group that is a kernel, once fusion is done: why it is not a part of the last group
/// that writes something that it reads. Empty for the others, and where there is no such group.
std::vector<std::string_view> reasons_apart(const std::vector<std::unique_ptr<Group>>& groups,
                                            const Plan& plan, const Options& options);

} // namespace hotpass
