#include <boost/interprocess/mapped_region.hpp>
#include <string>
#include <system_error>

#include "mappable.hpp"
#include "ringloader/ipc/segment.hpp"

namespace ringloader::ipc {
namespace {

namespace bip = boost::interprocess;

bip::mode_t mode_of(Access access) {
  if (access == Access::kReadWrite) return bip::read_write;
  return access == Access::kReadOnly ? bip::read_only : bip::copy_on_write;
}

}  // namespace

Mapping::Mapping(const Segment& segment, Access access, std::size_t offset, std::size_t size) {
  try {
    auto region =
        std::make_shared<bip::mapped_region>(Mappable{segment.handle().native()}, mode_of(access),
                                             static_cast<bip::offset_t>(offset), size);
    bytes_ = {static_cast<std::byte*>(region->get_address()), size};
    region_ = std::move(region);
  } catch (const bip::interprocess_exception& error) {
    throw std::system_error(static_cast<int>(error.get_native_error()), std::system_category(),
                            "ringloader could not map " + std::to_string(size) +
                                " bytes of shared memory into its address space");
  }
}

}  // namespace ringloader::ipc
