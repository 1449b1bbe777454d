// All communicators of a rank, by what stands for them in an envelope.
//
// The index of a Session's communicator differs from rank to rank, so a sender tells each peer
// once, in an Alias, what its index stands for. A receive sends nothing, as its sender may have
// finalized.
#pragma once

#include <cassert>
#include <map>
#include <memory>

#include "matching/context.hpp"
#include "matching/endpoint.hpp"

namespace vrdma::matching {

class Contexts {
  public:
    static constexpr std::uint32_t max_index = UINT16_MAX;

    /// The context that a peer's id stands for. It is made if this rank has not opened it yet. Null
    /// if the id is invalid.
    [[gnu::always_inline]] Context* find(Endpoint& from, std::uint32_t id) {
        Context* known = id < indexed_.size()          ? indexed_[id].get()
                         : id == from.last_alias.first ? from.last_alias.second
                                                       : nullptr;
        return known != nullptr ? known : look_up(from, id);
    }

    Context& at(std::uint32_t index) {
        assert(index <= max_index);
        indexed_.resize(std::max<std::size_t>(indexed_.size(), index + 1));
        if (indexed_[index] == nullptr) {
            indexed_[index] = std::make_unique<Context>();
        }
        return *indexed_[index];
    }
    Context& at(const GlobalName& name) { return named_[name]; }

    void erase(const Context& context) {
        if (context.has_alias()) {
            named_.erase(GlobalName(context.name));
        } else {
            indexed_[context.id].reset();
        }
    }

    template <typename Visit>
    void for_each(Visit visit) {
        for (const auto& context : indexed_) {
            if (context != nullptr) {
                visit(*context);
            }
        }
        for (auto& [name, context] : named_) {
            visit(context);
        }
    }

  private:
    [[gnu::noinline]] Context* look_up(Endpoint& from, std::uint32_t id) {
        if (id <= max_index) {
            return &at(id);
        }
        const auto alias = from.aliases.find(id);
        from.last_alias = {id, alias != from.aliases.end() ? &at(alias->second) : nullptr};
        return from.last_alias.second;
    }

    std::vector<std::unique_ptr<Context>> indexed_;
    std::map<GlobalName, Context> named_;
};

}  // namespace vrdma::matching
