// TypeScript checks names against the browser's, so ESLint need not know them.
module.exports = [require("@eslint/js").configs.recommended, { rules: { "no-undef": "off" } }];
