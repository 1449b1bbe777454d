// Several short messages in one packet, whose tag is tag::bundle. Each is a record and its bytes,
// padded to a multiple of eight.
#pragma once

#include "lanes/verbs/data_path/message_queue.hpp"

namespace vrdma::verbs {

struct BundleRecord {
    std::uint32_t size;
    std::uint32_t tag;
};

/// A packet that is being filled with several short messages.
struct Bundle {
    /// Putting more messages than this in one packet would save next to nothing.
    static constexpr std::size_t most_messages = 32;

    static constexpr std::size_t room_for(std::size_t message) {
        return sizeof(BundleRecord) + cuda_reg::round_up(message, 8);
    }

    /// False if it does not fit, as in a bundle that is not open.
    [[gnu::always_inline]] bool add(Tag tag, Bytes head, Bytes body) noexcept {
        const auto message = static_cast<std::uint32_t>(head.size() + body.size());
        if (size + room_for(message) > capacity) {
            return false;
        }
        std::byte* record = MessageQueue::room_in(*buffer) + size;
        size += room_for(message);
        new (MessageQueue::room_in(*buffer) + size - 8) std::uint64_t(0);
        new (record) BundleRecord{message, tag};
        copy_bytes(record + sizeof(BundleRecord), head);
        copy_bytes(record + sizeof(BundleRecord) + head.size(), body);
        return true;
    }

    /// Calls `take(tag, message)` for each in one that has arrived. False if it is malformed.
    template <typename Take>
    static bool unpack(Bytes records, const Take& take) {
        while (const auto record = decode_front<BundleRecord>(records)) {
            const auto tag = static_cast<Tag>(record->tag);
            // Open MPI's own messages are passed on without the lock, which would upset the order.
            if (room_for(record->size) > records.size() || !tag::is_ours(tag)) {
                return false;
            }
            take(tag, records.subspan(sizeof(BundleRecord), record->size));
            records = records.subspan(room_for(record->size));
        }
        return records.empty();
    }

    cuda_reg::Buffer* buffer = nullptr;
    std::uint32_t size = 0;
    std::uint32_t capacity = 0;
};

}  // namespace vrdma::verbs
