// tsc checks which names are defined.
module.exports = [require("@eslint/js").configs.recommended, { rules: { "no-undef": "off" } }];
