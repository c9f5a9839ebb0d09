#include "call.h"

namespace jaxnets {

Index Array::size(int begin, int end) const {
  Index product = 1;
  for (int d = begin; d < end; ++d) product *= dims[d];
  return product;
}

}  // namespace jaxnets
